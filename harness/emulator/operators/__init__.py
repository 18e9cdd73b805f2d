"""The aclnn operators that the emulator has, and the kernels that compute them."""
