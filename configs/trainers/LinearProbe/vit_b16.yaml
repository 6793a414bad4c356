# LinearProbe on ViT-B/16. -1 and auto take the value for the dataset and protocol from configs/settings.yaml.
MODEL:
  BACKBONE:
    NAME: ViT-B/16
INPUT:
  SIZE: [-1, -1]
  INTERPOLATION: auto
  TRANSFORMS: [auto]
  RRCROP_SCALE: [-1.0, -1.0]
  PIXEL_MEAN: [-1.0, -1.0, -1.0]
  PIXEL_STD: [-1.0, -1.0, -1.0]
DATALOADER:
  NUM_WORKERS: -1
  TRAIN_X:
    BATCH_SIZE: -1
  TEST:
    BATCH_SIZE: 100
OPTIM:
  NAME: sgd
  LR: -1.0
  MAX_EPOCH: -1
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 1.0e-5
TRAIN:
  PRINT_FREQ: 100
