"""DrivingSDK's operators."""
