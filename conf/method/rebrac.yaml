_target_: offline_udrl.ReBRAC
search:  # what `udrl tune` tries
  actor_bc_weight: {log: [1e-3, 0.3]}
  critic_bc_weight: {log: [1e-3, 0.5]}
