"""The kernels of each kind of device."""
