"""``torch.optim`` optimizers: run as transforms, and their states imported and exported.

from_torch: The transform. On each update it builds the optimizer, restores it, and steps.
recipe: That update, on copies of the parameters.
inventory, slot_format: All that an optimizer object holds as notes, and those as fixed tensors.
trial: Made-up updates at ``init``, which show what room the slots need.
states: `import_state` and `export_state`.
paired_moments, handover: Their work for a built-in optimizer, and for `from_torch`.
"""
