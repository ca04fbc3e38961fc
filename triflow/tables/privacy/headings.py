"""What the words of a column's name, its *heading*, say about its values.

The lists are English, with a few words of other languages. ``Heading`` splits a name into words and
finds its subject. The rest of ``privacy`` and the schema's guesses compare those with the lists.
A *key* is a column whose values stand for persons or things, such as "customer_id".
"""

import re
from dataclasses import dataclass
from typing import Any


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These are roles of people. A column with such a name may be a key even without "id".
PEOPLE = _words(
    "person patient customer client cust user member employee emp staff worker student pupil "
    "subject subj participant respondent applicant candidate borrower owner holder policyholder "
    "cardholder insured claimant driver rider donor subscriber buyer author doctor physician nurse "
    "teacher manager agent rep salesperson cashier operator player voter tenant resident recipient "
    "sender beneficiary individual household account acct kunde kunden mitarbeiter cliente "
    "paciente usuario utilisateur"
)
# Alone, these are often counts or amounts. Before a word such as "id" they are keys.
PERSONAL = _words(
    "passenger guest child mother father parent visitor family pat card tax social security "
    "national insurance policy nhs medical record health loyalty membership personnel bank cell "
    "license licence badge device"
)
CONTACTS = _words(
    "email mail phone telephone tel mobile cellphone fax contact address addr street ip iban ssn "
    "mrn npi passport plate imei login username nickname telefon telefono adresse konto"
)
PERSONAL_NAMES = _words(
    "firstname lastname fullname givenname familyname middlename maidenname surname forename "
    "fname lname vorname nachname apellido prenom"
)
# These make a column a key, whatever stands beside them.
OPAQUE_KEYS = _words("id uuid guid key")
KEYS = OPAQUE_KEYS | _words("no nr nbr num number code ref hash token name identifier nummer")
GOODS = _words(
    "shop store branch outlet merchant product item article sku upc ean gtin isbn part brand "
    "model make maker manufacturer supplier vendor company firm restaurant hotel warehouse"
)
PLACES = _words(
    "city town village county state province region country district zone borough area location "
    "site station airport port school hospital clinic origin destination zip zipcode postcode "
    "postal plz fips tract neighborhood neighbourhood"
)
# Rows can be about these things, instead of persons.
THINGS = (
    GOODS
    | PLACES
    | _words(
        "category cat class type kind label group level status diagnosis diag icd drug procedure "
        "route flight line sensor machine plant batch lot gene species movie film book song title "
        "course department team campaign ticker symbol color colour job occupation industry "
        "description plan car vehicle dx medication variant version browser os"
    )
)
TIMES = _words("date day time timestamp ts datetime week month year epoch period datum")
# Numbers under such a name are quantities, however long or distinct they are.
MEASURES = _words(
    "per amount balance price cost revenue sale sales income salary value total sum count spend "
    "seconds minutes hours days years ns ms bytes size length volume population gdp cap rate score "
    "duration distance weight age assets budget profit"
)
BIRTH = _words("dob birth birthday birthdate born geburtsdatum naissance nacimiento")
# No measurement determines these lasting traits. So if rows with the same number always agree in
# one of them, that number identifies the person.
LASTING = _words("sex gender ethnicity religion hiv geschlecht sexe sexo")
TRAITS = BIRTH | LASTING | _words("age race")
# Only a person has these.
PRIVATE = BIRTH | LASTING | _words("salary wage wages income hire hired bmi marital")
# A building or a town can have these too.
OFTEN_PERSONAL = _words("age race height blood male female")
# These turn a person's trait into a statistic of many persons.
AGGREGATES = _words("median mean avg average per capita rate total sum count pct percent share")

# A word is a run of capitals, or of small letters after at most one capital.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
# A word such as "customerid" is split if it is one of the stems with one of the endings.
_ENDINGS = (*sorted(KEYS), "address")
_STEMS = PEOPLE | PERSONAL | CONTACTS | THINGS | TIMES


@dataclass(frozen=True)
class Heading:
    """A column's name, split into words.

    Attributes:
        words: All words, in lower case.
        subject: The last word that is not one such as "id" or "name"; empty if there is none.
        key: The word such as "id" or "name" that goes with the subject; empty if there is none.

    Examples:
        >>> Heading.of("customerNo")
        Heading(words=('customer', 'no'), subject='customer', key='no')
    """

    words: tuple[str, ...]
    subject: str
    key: str

    @classmethod
    def of(cls, name: Any) -> "Heading":
        words: list[str] = []
        for word in _WORD.findall(str(name).replace("#", " No ")):
            words += _split(word.lower())
        compound = "".join(words[-2:])
        if compound in PERSONAL_NAMES:  # In "last name", the subject is not "last".
            words[-2:] = [compound]
        subject = next((word for word in reversed(words) if word not in KEYS), "")
        # In front, only "id" and its like make a key: "num customer" is a count.
        keys = KEYS.intersection(words[-1:]) or {*OPAQUE_KEYS, "name"}.intersection(words[:1])
        return cls(tuple(words), subject, min(keys, default=""))

    @property
    def is_personal(self) -> bool:
        """Whether it names a person's trait, such as "age", and not a statistic of many."""
        return self.has(PRIVATE, OFTEN_PERSONAL) and not self.has(AGGREGATES)

    def has(self, *lists: frozenset[str]) -> bool:
        """Say whether any of its words is in one of these lists."""
        return any(words.intersection(self.words) for words in lists)

    def is_about(self, *lists: frozenset[str]) -> bool:
        """Say whether its subject, in the singular or the plural, is in one of these lists."""
        forms = {self.subject, self.subject.removesuffix("s")}
        return any(words & forms for words in lists)


def _split(word: str) -> list[str]:
    """Split a word such as "customerid" or "emailaddress" in two."""
    for ending in _ENDINGS:
        stem = word.removesuffix(ending)
        if stem != word and stem in _STEMS and word not in PERSONAL_NAMES:
            return [stem, ending]
    return [word]
