"""Read the frames of cameras from videos, arrays, Parquet columns and image files, one frame for each action."""
