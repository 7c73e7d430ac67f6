"""The file formats that tensors are stored in: headers only, with no device in sight."""
