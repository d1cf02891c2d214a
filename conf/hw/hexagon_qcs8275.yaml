# The Hexagon NPU of a Linux board with a QCS8275.
defaults:
  - hexagon
  - _self_

chip: qcs8275
