DATASET:
  NAME: ImageFolder
