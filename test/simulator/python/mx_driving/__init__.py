"""A stand-in for DrivingSDK."""
