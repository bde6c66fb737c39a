_target_: two_stage.TwoStage
