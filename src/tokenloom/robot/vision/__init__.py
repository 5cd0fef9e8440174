"""A policy's cameras: their settings, how their frames are resized, and how they are found in an observation."""
