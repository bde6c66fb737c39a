_target_: offline_udrl.RWR
name: Tuned RWR
learning_rate: 0.00953
weight_decay: 0.123
temperature: 0.0235
