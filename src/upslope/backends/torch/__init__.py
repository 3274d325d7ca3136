"""All that needs PyTorch: the autograd learner, the trunks and the ONNX export.

A *trunk* is the module in front of the actor and the critic: convolutions, or a user's network.

Every new tensor here names its device, so a program's `torch.set_default_device` changes nothing.
"""
