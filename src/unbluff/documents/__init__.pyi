from .index import Hit as Hit
from .index import Index as Index
from .loading import read_documents as read_documents
from .passages import Block as Block
from .passages import Documents as Documents
from .passages import Passage as Passage
