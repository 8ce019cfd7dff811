"""From unlabelled videos, images and cameras to a COCO dataset, with a model as the teacher."""
