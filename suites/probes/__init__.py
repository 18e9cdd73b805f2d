"""What the device model assumes about CANN, asked of the CANN that is there."""
