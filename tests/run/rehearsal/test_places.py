import pytest

from pillion.rehearsal.places import Place, resume_points


@pytest.mark.parametrize("length", [2, 3, 4, 6, 8, 10, 12, 100])
def test_one_resume_point_is_in_the_middle_of_the_second_epoch(length):
    steps = max(30, 3 * length + 1)
    places = [Place(1, 0, 0, 0, 0, False)]
    for epoch in range(steps // length + 1):
        places += [Place(1, epoch * length + batch, epoch, batch, 0, True) for batch in range(length + 1)]
        places += [Place(1, (epoch + 1) * length, epoch + 1, 0, 0, False)]
    points = resume_points([each for each in places if each.step <= steps])
    assert len(points) == 2 and all(0 < each.batch < length for each in points)
    assert 1 in [each.epoch for each in points]
