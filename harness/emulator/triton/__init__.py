"""What Triton needs in order to be imported under emulation. No Triton kernel can be compiled or run."""
