# For a small base whose captions were category words: it knows no others.
# A word that has no photos gives way to one of the photos' own categories.
version: 1
categories:
  mountain: [mountain]
  desert: [desert]
  ocean: [ocean]
  forest: [forest]
