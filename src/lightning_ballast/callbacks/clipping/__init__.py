"""`GradientClip`."""
