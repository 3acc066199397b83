// Every op of the composite dialect.

include "kiln/Composite/Calls.td"
include "kiln/Composite/Detection.td"
include "kiln/Composite/Random.td"
include "kiln/Composite/Recurrent.td"
include "kiln/Composite/Sampling.td"
include "kiln/Composite/Scans.td"
include "kiln/Composite/Searches.td"
include "kiln/Composite/Signals.td"
include "kiln/Composite/Windows.td"
