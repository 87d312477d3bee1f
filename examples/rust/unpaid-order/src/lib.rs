//! Cancels an order that is still unpaid, and puts its items back in stock.
//!
//! The statements are one transaction, which commits only if the attempt is done. The first changes the order only if
//! it is unpaid, and locks its row, so a payment comes either wholly before it or too late.
//!
//! Tables: `orders (id, status)`, `order_items (order_id, sku, quantity)` and `products (sku, stock)`.
//! Param: `{"order": 7}`.

use ondue_sdk::sql::{self, Dialect, Query};
use ondue_sdk::{Result, Task};

#[derive(serde::Deserialize)]
struct Param {
    order: i64,
}

#[derive(serde::Deserialize)]
struct Item {
    sku: String,
    quantity: u32,
}

#[derive(Debug, PartialEq, serde::Serialize)]
struct Answer {
    cancelled: bool,
    restocked: u64,
}

#[ondue_sdk::executor(config = [], check = dialect)]
fn cancel_if_unpaid(task: Task<Param>) -> Result<Answer> {
    let order = task.param.order;
    let cancel = query("UPDATE orders SET status = 'cancelled' WHERE id = $1 AND status = 'unpaid'")?;
    if cancel.bind(order).execute()?.count == 0 {
        return Ok(Answer { cancelled: false, restocked: 0 });
    }
    // Transactions that lock products in the same order do not deadlock.
    let items: Vec<Item> =
        query("SELECT sku, quantity FROM order_items WHERE order_id = $1 ORDER BY sku")?.bind(order).fetch_all()?;
    for Item { sku, quantity } in &items {
        query("UPDATE products SET stock = stock + $1 WHERE sku = $2")?.bind(quantity).bind(sku).execute()?;
    }
    Ok(Answer { cancelled: true, restocked: items.iter().map(|item| u64::from(item.quantity)).sum() })
}

/// Lets this example run on either database. A plugin for one shop would call `sql::query` itself.
fn query(statement: &str) -> Result<Query> {
    Ok(match dialect()? {
        Dialect::Postgres => sql::query(statement),
        Dialect::Mysql => sql::query(statement.replace("$1", "?").replace("$2", "?")),
    })
}

fn dialect() -> Result<Dialect> {
    Ok(sql::database()?.dialect)
}

#[cfg(test)]
mod tests {
    use ondue_sdk::Error;
    use ondue_sdk::sql::Value;
    use ondue_sdk::testing::Daemon;

    use super::*;

    fn unpaid_with_two_items() -> Daemon {
        Daemon::default().sql_count(1).sql_rows(&["sku", "quantity"], &[&[&"cup", &1], &[&"tea", &2]])
    }

    #[test]
    fn an_unpaid_order_is_cancelled_and_restocked() {
        let mut daemon = unpaid_with_two_items().sql_count(1).sql_count(1);
        assert_eq!(daemon.run(cancel_if_unpaid, r#"{"order": 7}"#), Ok(Answer { cancelled: true, restocked: 3 }));
        assert_eq!(daemon.committed[0].parameters, [Value::Integer(7)]);
        assert_eq!(daemon.committed[3].parameters, [Value::Integer(2), Value::Text("tea".into())]);
    }

    #[test]
    fn a_paid_order_is_left_alone() {
        let mut daemon = Daemon::default().sql_count(0);
        assert_eq!(daemon.run(cancel_if_unpaid, r#"{"order": 7}"#), Ok(Answer { cancelled: false, restocked: 0 }));
        assert_eq!(daemon.statements.len(), 1);
    }

    #[test]
    fn a_restock_that_fails_takes_the_cancel_with_it() {
        let mut daemon = unpaid_with_two_items().sql_count(1).sql_error("22003", "integer out of range");
        assert!(matches!(daemon.run(cancel_if_unpaid, r#"{"order": 7}"#), Err(Error::Retry { .. })));
        assert_eq!((daemon.statements.len(), daemon.committed.len()), (4, 0));
    }
}
