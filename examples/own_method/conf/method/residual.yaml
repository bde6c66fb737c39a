_target_: residual.Residual
search:
  learning_rate: {log: [3e-4, 1e-2]}
  activation: [nn.GELU, nn.SiLU, nn.ReLU]
