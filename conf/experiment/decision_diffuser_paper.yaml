# @package _global_
# Decision Diffuser at its paper's size, from anuragajay/decision-diffuser at 19c7ed3. We have never trained it out.
defaults:
  - override /method: decision_diffuser
method:
  plan: 100
  steps: 200
  unet: [128, 512, 1024]
  horizon: false
train:
  updates: 1000000
  batch_size: 64
  learning_rate: 2e-4
