"""Readers for robot demonstrations: LeRobot, HDF5, zarr, NumPy, CSV and JSON, each as a stream of episodes."""
