"""The autograd learner, the trunks and the ONNX export: all that needs PyTorch.

Every new tensor here names its device, so a program's `torch.set_default_device` changes nothing.
"""
