# A subject's box with the horizon, on the scenes of `layout`, whose base folder base= can name.
preset: layout
condition: subject
variant: [placed, paper]
generate: {seeds: 25, validation_seeds: 8}
