"""The parts of `ds_report` that env_report.py does not hold. Importing this package must not import torch.

problems   what a check finds, and how that is printed
cluster    `ds_report --cluster`: the order of the checks
meeting    how its ranks talk, with nothing but torch's store
probes     what each rank tries
verdicts   what the first rank concludes from all ranks' results
"""
