"""The card and the software that the emulator claims to be."""

CHIP = "Ascend910B3"
CANN_VERSION = "8.5.0"
DRIVER_VERSION = "25.5.0"
