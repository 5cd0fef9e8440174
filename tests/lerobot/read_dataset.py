"""Save every frame of a data set as LeRobot reads it: python read_dataset.py FOLDER OUT.npz"""

import sys

import numpy as np
from lerobot.datasets import LeRobotDataset


def main(root, out):
    dataset = LeRobotDataset("local/recording", root=root, video_backend="pyav")
    frames = [dataset[index] for index in range(len(dataset))]
    np.savez(out, **{key: np.array([np.asarray(frame[key]) for frame in frames]) for key in frames[0]})


if __name__ == "__main__":
    main(*sys.argv[1:])
