"""The only package that knows the private methods of TRL's and transformers' trainers.

Each class extends the one before it: `GenerationHooks`, `SamplingHooks`, `TrainingHooks`, `HeldOutHooks`,
`ResumingHooks`, `StoringHooks`, `PublishingHooks`, `SupervisedHooks`. None calls a name that only a subclass defines.
tests/trainers/test_private_names.py checks that, and lists every private name that is relied on.
"""
