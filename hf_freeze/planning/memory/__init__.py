"""The bytes that a run takes on the device, on the host and on the disk."""
