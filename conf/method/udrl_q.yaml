_target_: offline_udrl.UDRLQ
search:  # what `udrl tune` tries
  q_weight: {log: [0.1, 5]}
  temperature: {log: [0.01, 0.5]}
