//! Subscription filters: `attributes:key`, `attributes.key = "v"`, `!=` and `hasPrefix(attributes.key, "v")`, joined by
//! `AND`, `OR`, `NOT` and brackets.

use std::collections::BTreeMap;

use crate::connector::pubsub::Error;

/// The service's limit, which also bounds how deep the parser goes.
const MAX_FILTER_BYTES: usize = 256;

pub(super) enum Filter {
    Has(String),
    Equals(String, String),
    HasPrefix(String, String),
    Not(Box<Filter>),
    All(Vec<Filter>),
    Any(Vec<Filter>),
}

impl Filter {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_FILTER_BYTES {
            return Err(Error::invalid(format!("the filter is over {MAX_FILTER_BYTES} bytes")));
        }
        let mut parser = Parser(text);
        let filter = if text.trim().is_empty() { Some(Self::All(Vec::new())) } else { parser.parse_expression() };
        let filter = filter.filter(|_| parser.0.trim().is_empty());
        filter
            .ok_or_else(|| Error::invalid(format!("the filter cannot be read at byte {}", text.len() - parser.0.len())))
    }

    pub(super) fn matches(&self, attributes: &BTreeMap<String, String>) -> bool {
        match self {
            Self::Has(key) => attributes.contains_key(key),
            Self::Equals(key, value) => attributes.get(key) == Some(value),
            Self::HasPrefix(key, prefix) => attributes.get(key).is_some_and(|value| value.starts_with(prefix)),
            Self::Not(filter) => !filter.matches(attributes),
            Self::All(filters) => filters.iter().all(|filter| filter.matches(attributes)),
            Self::Any(filters) => filters.iter().any(|filter| filter.matches(attributes)),
        }
    }
}

/// Holds the unparsed rest of the text.
struct Parser<'a>(&'a str);

impl Parser<'_> {
    /// `AND` and `OR` do not mix without brackets.
    fn parse_expression(&mut self) -> Option<Filter> {
        let mut terms = vec![self.parse_term()?];
        let operator = if self.0.trim_start().starts_with("OR") { "OR" } else { "AND" };
        while self.consume(operator).is_some() {
            terms.push(self.parse_term()?);
        }
        Some(if operator == "OR" { Filter::Any(terms) } else { Filter::All(terms) })
    }

    fn parse_term(&mut self) -> Option<Filter> {
        if self.consume("NOT").or_else(|| self.consume("-")).is_some() {
            return Some(Filter::Not(Box::new(self.parse_term()?)));
        }
        if self.consume("(").is_some() {
            let inner = self.parse_expression()?;
            return self.consume(")").map(|()| inner);
        }
        if self.consume("hasPrefix").is_some() {
            ["(", "attributes", "."].into_iter().try_for_each(|word| self.consume(word))?;
            let key = self.parse_key()?;
            self.consume(",")?;
            let prefix = self.parse_string()?;
            return self.consume(")").map(|()| Filter::HasPrefix(key, prefix));
        }
        self.consume("attributes")?;
        if self.consume(":").is_some() {
            return self.parse_key().map(Filter::Has);
        }
        self.consume(".")?;
        let (key, negated) = (self.parse_key()?, self.consume("!").is_some());
        self.consume("=")?;
        let equals = Filter::Equals(key, self.parse_string()?);
        Some(if negated { Filter::Not(Box::new(equals)) } else { equals })
    }

    fn parse_key(&mut self) -> Option<String> {
        self.parse_string().or_else(|| {
            let rest = self.0.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-');
            let key = &self.0[..self.0.len() - rest.len()];
            self.0 = rest;
            (!key.is_empty()).then(|| key.to_owned())
        })
    }

    fn parse_string(&mut self) -> Option<String> {
        let mut strings = serde_json::Deserializer::from_str(self.0).into_iter::<String>();
        let string = strings.next()?.ok()?;
        self.0 = &self.0[strings.byte_offset()..];
        Some(string)
    }

    fn consume(&mut self, word: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(word)?;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_matches_as_documented() {
        let attributes = BTreeMap::from([("kind".to_owned(), "order".to_owned()), ("a.b".to_owned(), String::new())]);
        for (filter, expected) in [
            ("", true),
            ("attributes:kind", true),
            (r#"attributes:"a.b" AND NOT attributes:other"#, true),
            (r#"attributes.kind = "order""#, true),
            (r#"attributes.kind != "order""#, false),
            (r#"attributes.other != "order""#, true),
            (r#"attributes:x OR (hasPrefix(attributes.kind, "or") AND -attributes:y)"#, true),
            (r#"hasPrefix(attributes.kind, "x")"#, false),
        ] {
            assert_eq!(Filter::parse(filter).unwrap().matches(&attributes), expected, "{filter}");
        }
        for filter in
            ["data = \"x\"", "attributes:a AND attributes:b OR attributes:c", "attributes.a = b", "(attributes:a"]
        {
            assert!(Filter::parse(filter).is_err(), "{filter}");
        }
    }
}
