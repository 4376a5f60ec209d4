import pytest
import tiny


@pytest.fixture(scope="session")
def model():
    return tiny.get_network_and_model()[1]


@pytest.fixture(scope="session")
def choice_records():
    return [{"question": f"Is {i} big?", "answer": f"{i % 7}", "wrong": ["no", f"{i}x"]} for i in range(40)]
