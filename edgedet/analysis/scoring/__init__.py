"""The parts of `edgedet eval`: matching, the best threshold, and the precision-recall plot."""
