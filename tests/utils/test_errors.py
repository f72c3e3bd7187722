from anchorcomp.utils.errors import suggest_name


def test_a_few_names_are_listed_and_of_many_only_the_nearest():
    assert suggest_name("skye", ["sea", "sky"]) == "Did you mean sky?"
    assert suggest_name("dog", ["sky", "sea"]) == "Choose from: sea, sky."
    many = ["a large hot dog", *map(str, range(1202))]
    assert suggest_name("dog", many) == "The nearest of the 1,203 is a large hot dog."
