"""What the device computes. Each kernel is CPU torch on views of the device's memory."""
