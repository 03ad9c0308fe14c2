"""Running a call on several devices."""
