kiln_library(KilnTuning Contender.cpp Tune.cpp TuneReport.cpp LINK KilnSession)
