_target_: flow.Flow
