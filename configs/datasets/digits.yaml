DATASET:
  NAME: Digits
