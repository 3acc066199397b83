// Every op of the composite dialect.

include "kiln/Composite/Scans.td"
