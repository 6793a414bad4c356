"""Methods, their trainers, and as plain functions the loop, the step and the evaluation."""
