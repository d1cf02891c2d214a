# The Hexagon NPU of a Snapdragon X2 Elite laptop.
defaults:
  - hexagon
  - _self_

chip: sc8480xp
