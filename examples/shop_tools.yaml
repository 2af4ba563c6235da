# What the model in configs/shop_simulated.yaml is offered. The methods of Shop run the calls.
- name: find_order
  description: Gives an order's item, status and address.
  parameters: &one_order
    type: object
    properties: {order_id: {type: string}}
    required: [order_id]
- name: cancel_order
  description: Cancels an order that is pending.
  parameters: *one_order
- name: refund
  description: Refunds an order that has been delivered.
  parameters: *one_order
- name: change_address
  description: Sends an order that is pending to another address.
  parameters:
    type: object
    properties: {order_id: {type: string}, address: {type: string}}
    required: [order_id, address]
