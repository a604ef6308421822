"""`EMA`, `PostHocEMA` and `EMATeacher`."""
