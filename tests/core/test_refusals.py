import pytest

from gateway.core.refusals import Cause, Refusal, problem_in, unavailable_text


@pytest.mark.parametrize(
    ("cause", "problem"),
    [
        (Cause.UPSTREAM_UNAVAILABLE, "it exited. Twice"),
        (Cause.SIGN_IN_REQUIRED, "The user must sign in to shop"),
        (Cause.CREDENTIAL_REFUSED, "The server shop does not accept the credential that it was sent (HTTP 401)"),
    ],
)
def test_person_is_told_a_servers_problem_without_the_advice_to_the_model(cause, problem):
    assert problem_in(Refusal(cause, detail="it exited. Twice").text("shop", "The call"), "shop") == problem


def test_problem_is_found_where_no_advice_is_given():
    assert problem_in(unavailable_text("shop", "it gave no answer"), "shop") == "it gave no answer."
