"""What a run can learn: pretraining, SFT, DPO and imitation. `base.Task` is the seam."""
