//! The setting `where`, as far as it can be read without the schema. It refuses all SQL but what the mirror judges
//! exactly as PostgreSQL does.

use serde::Serialize;
use sqlparser::{
    ast::{BinaryOperator, CastKind, Expr, InTarget, UnaryOperator, Value},
    dialect::PostgreSqlDialect,
    parser::Parser,
    tokenizer::Token,
};

use crate::model::Operator;

/// The parser's tree is as deep as a chain of ORs is long, and is dropped by recursion.
const MAX_BYTES: usize = 64 << 10;

/// Its JSON is stored with sink tables: see [`crate::model::Term`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Predicate {
    Constant(Option<bool>),
    Not(Box<Predicate>),
    All(Vec<Predicate>),
    Any(Vec<Predicate>),
    IsNull(String),
    /// `a = 1` is a list of one.
    In(String, Vec<Literal>),
    WithValue(String, Operator, Literal),
    WithColumn(String, Operator, String),
    Like {
        column: String,
        pattern: Option<String>,
        escape: Option<char>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Literal {
    Null,
    Bool(bool),
    Number(String),
    /// With its type, as in `DATE '2026-01-02'`.
    Text(String, Option<String>),
}

impl Predicate {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err("is longer than the limit of 64 KiB".into());
        }
        if text.to_lowercase().starts_with("where ") {
            return Err("give the condition without the word WHERE".into());
        }
        let unreadable = |error| format!("is no SQL condition: {error}");
        let mut parser = Parser::new(&PostgreSqlDialect {}).try_with_sql(text).map_err(unreadable)?;
        let expression = parser.parse_expr().map_err(unreadable)?;
        match parser.peek_token().token {
            Token::EOF => condition(&expression),
            next => Err(format!("is no SQL condition: it goes on with `{next}`")),
        }
    }

    /// The parts that it joins by AND.
    pub fn terms(&self) -> Vec<&Self> {
        if let Self::All(parts) = self { parts.iter().flat_map(Self::terms).collect() } else { vec![self] }
    }

    pub fn columns_mut(&mut self) -> Vec<&mut String> {
        match self {
            Self::Constant(_) => Vec::new(),
            Self::Not(inner) => inner.columns_mut(),
            Self::All(parts) | Self::Any(parts) => parts.iter_mut().flat_map(Self::columns_mut).collect(),
            Self::IsNull(column)
            | Self::In(column, _)
            | Self::WithValue(column, ..)
            | Self::Like { column, .. } => {
                vec![column]
            }
            Self::WithColumn(column, _, other) => vec![column, other],
        }
    }

    fn negated_if(self, is_negated: bool) -> Self {
        if is_negated { Self::Not(Box::new(self)) } else { self }
    }
}

fn refusal(part: &Expr) -> String {
    format!(
        "`{part}` is not supported. A condition may compare columns and plain values, and use IN, IS NULL, LIKE, AND, \
         OR and NOT"
    )
}

fn condition(expression: &Expr) -> Result<Predicate, String> {
    let named = |part: &Expr| {
        column(part).ok_or_else(|| refusal(if literal(part).is_ok() { expression } else { part }))
    };
    Ok(match expression {
        Expr::Nested(inner) => condition(inner)?,
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => condition(expr)?.negated_if(true),
        Expr::BinaryOp { op: BinaryOperator::And, .. } => {
            Predicate::All(chain(expression, &BinaryOperator::And)?)
        }
        Expr::BinaryOp { op: BinaryOperator::Or, .. } => {
            Predicate::Any(chain(expression, &BinaryOperator::Or)?)
        }
        Expr::BinaryOp { left, op, right } => {
            let operator = operator(op).ok_or_else(|| refusal(expression))?;
            match (column(left), column(right)) {
                (Some(left), Some(right)) => Predicate::WithColumn(left, operator, right),
                (Some(left), None) => comparison(left, operator, literal(right)?),
                (None, _) => {
                    let value = literal(left)?;
                    comparison(named(right)?, operator.mirrored(), value)
                }
            }
        }
        Expr::IsNull(inner) => Predicate::IsNull(named(inner)?),
        Expr::IsNotNull(inner) => Predicate::IsNull(named(inner)?).negated_if(true),
        Expr::In { expr, target: InTarget::List(list), negated, global: false } => {
            Predicate::In(named(expr)?, list.iter().map(literal).collect::<Result<_, _>>()?)
                .negated_if(*negated)
        }
        Expr::Like { negated, any: false, expr, pattern, escape_char } => {
            let pattern = match literal(pattern)? {
                Literal::Text(pattern, None) => Some(pattern),
                Literal::Null => None,
                _ => return Err(refusal(expression)),
            };
            let escape = escape_char.as_ref().map_or("'\\'".into(), ToString::to_string);
            let escape = match escape.chars().collect::<Vec<_>>()[..] {
                ['\'', '\''] => None,
                ['\'', escape, '\''] => Some(escape),
                _ => return Err(refusal(expression)),
            };
            Predicate::Like { column: named(expr)?, pattern, escape }.negated_if(*negated)
        }
        _ => match (column(expression), literal(expression)) {
            (Some(flag), _) => Predicate::In(flag, vec![Literal::Bool(true)]),
            (_, Ok(Literal::Bool(truth))) => Predicate::Constant(Some(truth)),
            (_, Ok(Literal::Null)) => Predicate::Constant(None),
            _ => return Err(refusal(expression)),
        },
    })
}

fn comparison(column: String, operator: Operator, value: Literal) -> Predicate {
    if operator == Operator::Equal {
        Predicate::In(column, vec![value])
    } else {
        Predicate::WithValue(column, operator, value)
    }
}

fn chain(mut expression: &Expr, joint: &BinaryOperator) -> Result<Vec<Predicate>, String> {
    let mut parts = Vec::new();
    while let Expr::BinaryOp { left, op, right } = expression
        && op == joint
    {
        parts.push(&**right);
        expression = left;
    }
    [expression].into_iter().chain(parts.into_iter().rev()).map(condition).collect()
}

fn operator(op: &BinaryOperator) -> Option<Operator> {
    Some(match op {
        BinaryOperator::Eq => Operator::Equal,
        BinaryOperator::NotEq => Operator::Unequal,
        BinaryOperator::Lt => Operator::Less,
        BinaryOperator::LtEq => Operator::AtMost,
        BinaryOperator::Gt => Operator::Greater,
        BinaryOperator::GtEq => Operator::AtLeast,
        _ => return None,
    })
}

fn column(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Nested(inner) => column(inner),
        Expr::Identifier(name) if name.quote_style.is_some() => Some(name.value.clone()),
        Expr::Identifier(name) => Some(name.value.to_ascii_lowercase()),
        _ => None,
    }
}

fn literal(expression: &Expr) -> Result<Literal, String> {
    let typed = |text: Option<&Value>, sql_type: String| match text {
        Some(Value::SingleQuotedString(text)) => {
            Ok(Literal::Text(text.clone(), Some(sql_type.to_lowercase())))
        }
        _ => Err(refusal(expression)),
    };
    match expression {
        Expr::Nested(inner) => literal(inner),
        Expr::Value(value) => match &value.value {
            Value::Null => Ok(Literal::Null),
            Value::Boolean(truth) => Ok(Literal::Bool(*truth)),
            Value::Number(digits, _) => Ok(Literal::Number(digits.to_string())),
            Value::SingleQuotedString(text) => Ok(Literal::Text(text.clone(), None)),
            _ => Err(refusal(expression)),
        },
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match literal(expr)? {
            Literal::Number(digits) if !digits.starts_with('-') => Ok(Literal::Number(format!("-{digits}"))),
            _ => Err(refusal(expression)),
        },
        Expr::TypedString(it) => typed(Some(&it.value.value), it.data_type.to_string()),
        Expr::Cast { kind: CastKind::DoubleColon | CastKind::Cast, expr, data_type, .. } => {
            typed(if let Expr::Value(it) = &**expr { Some(&it.value) } else { None }, data_type.to_string())
        }
        _ => Err(refusal(expression)),
    }
}
