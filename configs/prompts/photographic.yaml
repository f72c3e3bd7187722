# For real text-to-image models. No prompt says where the horizon is, or how much sky there is.
version: 1
categories:
  mountain:
    - a photograph of a snowy mountain range at sunrise
    - a photograph of granite peaks beyond an alpine meadow
    - a photograph of blue mountain ridges fading into haze
    - a photograph of a volcano across a grassy plain, late afternoon
    - a photograph of jagged summits behind a glacial lake
    - a photograph of a mountain pass in autumn, overcast light
    - a photograph of limestone mountains glowing at dusk
    - a photograph of a highland valley after rain
    - a photograph of a glacier between dark peaks at noon
    - a photograph of green foothills and distant mountains in spring
  ocean:
    - a photograph of the open ocean at sunset, gentle swell
    - a photograph of waves breaking on a rocky coast, overcast light
    - a photograph of a turquoise lagoon and white sand at noon
    - a photograph of a calm sea at dawn
    - a photograph of a stormy grey ocean with whitecaps
    - a photograph of sea stacks off a black sand beach
    - a photograph of tidal flats and the sea at dusk
    - a photograph of a small island across blue water
    - a photograph of chalk cliffs beside the sea, morning light
    - a photograph of surf rolling onto an empty beach in winter
  forest:
    - a photograph of a pine forest seen from a hill, morning mist
    - a photograph of an autumn forest across a still lake
    - a photograph of a rainforest canopy stretching into the distance
    - a photograph of a snowy spruce forest at dusk
    - a photograph of the edge of a birch forest beyond a meadow
    - a photograph of wooded hills in summer, late afternoon
    - a photograph of a river winding through boreal forest
    - a photograph of an oak woodland in spring, overcast light
    - a photograph of golden larch forest in a wide valley
    - a photograph of a forest clearing at sunrise
  desert:
    - a photograph of desert sand dunes in evening light
    - a photograph of a stony desert plain with distant mesas
    - a photograph of a cracked salt flat in the desert at noon
    - a photograph of a cactus desert at sunset
    - a photograph of rippled white desert dunes at dawn
    - a photograph of a dirt track crossing a red desert
    - a photograph of desert scrub before a thunderstorm
    - a photograph of a desert oasis with date palms
    - a photograph of eroded desert badlands, morning light
    - a photograph of a lone acacia in the desert at dusk
  arctic:
    - a photograph of arctic sea ice and icebergs in polar twilight
    - a photograph of frozen arctic tundra on a clear day
    - a photograph of an arctic fjord with drifting ice
    - a photograph of a windswept arctic ice sheet at noon
    - a photograph of an arctic coast under the midnight sun
    - a photograph of arctic snowfields with northern lights
    - a photograph of an arctic glacier meeting the sea
    - a photograph of arctic tundra in autumn colours
    - a photograph of arctic pack ice in thin fog
    - a photograph of a frozen arctic bay at dawn
  canyon:
    - a photograph of a red sandstone canyon from its rim, golden hour
    - a photograph of a river bend in a deep canyon at noon
    - a photograph of layered canyon walls after snowfall
    - a photograph of canyon buttes at sunrise
    - a photograph of a basalt canyon cut through a plateau
    - a photograph of a canyon filled with morning fog
    - a photograph of hoodoos along a canyon at dusk
    - a photograph of a dry canyon with scattered junipers
    - a photograph of a limestone canyon in summer
    - a photograph of branching canyons under passing clouds
other:
  - a photograph of {category} scenery at sunrise
  - a photograph of {category} scenery on a clear day
  - a photograph of {category} scenery, overcast light
  - a photograph of {category} scenery at sunset
  - a photograph of {category} scenery in morning mist
  - a photograph of {category} scenery after rain
  - a photograph of {category} scenery in winter
  - a photograph of {category} scenery in summer, late afternoon
  - a photograph of {category} scenery before a storm
  - a photograph of {category} scenery at dusk
validation:
  - a photo of {category} scenery in the golden hour
  - a photo of {category} scenery in dramatic weather
  - a wide-angle photo of {category} scenery as the sun comes up
  - a cinematic photo of {category} scenery
