"""Tables and offline pages on which a person labels chips. `satclf.fewlabel.suggest` selects the chips of a round."""

from satclf.labelling.review import write_review_queue, write_suspects_page

__all__ = ["write_review_queue", "write_suspects_page"]
