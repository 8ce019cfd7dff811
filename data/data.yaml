train: train/images
val: val/images
names: [red, green]
