"""Readers for robot demonstrations: LeRobot, HDF5, zarr, NumPy, tables and JSON, each as a stream of episodes."""
